"""Complex numbers as pairs of real ones, so that nothing after the lowering knows them.

`formulas` restates a call on the parts of its tensors. What only moves elements keeps its complex tensors, so
views and writes work as ever, and `parts` does it to each part. PyTorch's gradient of a complex tensor is the
pair of the gradients by its parts, so its convention follows, at every order and in both modes.
"""
