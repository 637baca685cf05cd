"""A DNC learns to copy sequences of bits (Graves et al., 2016), and draws where it writes and reads.

The controller is feed-forward, so it remembers nothing itself: every bit must go through the memory. The
model is trained on short sequences, and then copies longer ones with a larger memory and the same weights.

    python examples/copy_task.py [--steps N] [--picture FILE]
"""

import argparse
import time

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

import anyorder

BITS, BATCH = 8, 16
LONGEST, SLOTS = 10, 16
LONGER, MORE_SLOTS = (20, 40, 60), 64


def draw_task(length, batch):
    """The input shows the bits as ±1, then a marker, then blanks. The bits are due during the blanks."""
    bits = torch.randint(2, (length, batch, BITS)).float()
    x = torch.zeros(2 * length + 1, batch, BITS + 1)
    x[:length, :, :BITS] = 2 * bits - 1
    x[length, :, BITS] = 1
    return x, bits


def train(model, steps):
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    start = time.perf_counter()
    for step in range(1, steps + 1):
        length = int(torch.randint(1, LONGEST + 1, ()))
        x, bits = draw_task(length, BATCH)
        loss = F.binary_cross_entropy_with_logits(model(x)[0][-length:], bits)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 500 == 0:
            print(f"Step {step:5}: loss {loss.item():.1e}, {time.perf_counter() - start:.0f} s", flush=True)


@torch.no_grad()
def share_of_wrong_bits(model, length, slots, sequences=256):
    x, bits = draw_task(length, sequences)
    logits, _ = model(x, model.initial_state(sequences, memory_slots=slots))
    return ((logits[-length:] > 0) != bits).float().mean().item()


@torch.no_grad()
def draw_picture(model, cases, path):
    """One column for each (length, slots) case, with time running to the right."""
    figure = Figure(figsize=(11, 7), layout="constrained")
    columns = figure.subplots(4, len(cases), sharex="col", height_ratios=(1, 1, 2.5, 2.5)).T
    for column, (length, slots) in zip(columns, cases, strict=True):
        x = draw_task(length, 1)[0][:, 0]
        logits, _, weightings = model(
            x, model.initial_state(None, memory_slots=slots), return_weightings=True
        )
        answer = logits.tanh()
        answer[:-length] = 0  # Nothing is asked before the marker.
        panels = {
            "Input": (x, "RdBu", -1),
            "Output": (answer, "RdBu", -1),
            "Slot written": (weightings.write, "Greys", 0),
            "Slot read": (weightings.read[:, 0], "Greys", 0),
        }
        for axes, (label, (values, colours, lowest)) in zip(column, panels.items(), strict=True):
            axes.imshow(
                values.T.numpy(), colours, vmin=lowest, vmax=1, aspect="auto", interpolation="nearest"
            )
            axes.axvline(length, color="tab:orange", linewidth=1)
            axes.set_ylabel(label)
            axes.locator_params(integer=True)
        column[0].set_title(f"{length} vectors, {slots} slots")
        column[-1].set_xlabel("Step (the line is the marker)")
    figure.savefig(path, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=5000, help="training steps (default: %(default)s)")
    parser.add_argument("--picture", default="copy_task.png", help="where to draw (default: %(default)s)")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    model = anyorder.nn.DNC(
        BITS + 1,
        64,
        memory_slots=SLOTS,
        slot_size=16,
        read_heads=1,
        controller="feedforward",
        output_size=BITS,
    )
    train(model, options.steps)

    error = share_of_wrong_bits(model, LONGEST, SLOTS)
    print(f"Length {LONGEST}, {SLOTS} slots, the longest in training: {error:.2%} of bits wrong")
    for length in LONGER:
        small, large = (share_of_wrong_bits(model, length, slots) for slots in (SLOTS, MORE_SLOTS))
        print(f"Length {length}: {large:.2%} wrong with {MORE_SLOTS} slots, and {small:.2%} with {SLOTS}")
    draw_picture(model, [(LONGEST, SLOTS), (LONGER[1], MORE_SLOTS)], options.picture)
    print(f"Drew the weightings in {options.picture}")
    assert error < 0.01, "The model has not learned to copy. Train it for more steps."


if __name__ == "__main__":
    main()
