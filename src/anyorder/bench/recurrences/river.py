"""A bucket model of rivers: snow, soil, and a fast and a slow reservoir, with parameters for each basin."""

import torch
from torch import Tensor, nn

import anyorder


class BucketModel(nn.Module):
    def __init__(self, basins: int) -> None:
        super().__init__()
        self.raw = nn.Parameter(0.5 * torch.randn(6, basins))

    def forward(self, weather: Tensor) -> Tensor:
        """Daily (T, basins, 3) precipitation, temperature and potential evaporation, to (T, basins) flow."""
        melt_rate, capacity, shape, percolation, k_fast, k_slow = self.raw.sigmoid()
        melt_rate, capacity, shape, k_slow = 6 * melt_rate, 50 + 300 * capacity, 1 + 4 * shape, 0.1 * k_slow

        def step(stores: tuple[Tensor, ...], day: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
            snow, soil, fast, slow = stores
            precipitation, temperature, demand = day.unbind(-1)
            rain = torch.where(temperature > 0, precipitation, 0)
            melt = torch.minimum(snow, melt_rate * temperature.clamp(min=0))
            snow = snow + (precipitation - rain) - melt

            wetness = (soil / capacity).clamp(1e-6, 1)
            recharge = (rain + melt) * wetness**shape
            soil = soil + rain + melt - recharge - demand * wetness

            seepage = torch.minimum(fast + recharge, percolation)
            fast, slow = fast + recharge - seepage, slow + seepage
            return (snow, soil, (1 - k_fast) * fast, (1 - k_slow) * slow), k_fast * fast + k_slow * slow

        empty = torch.zeros_like(capacity)
        start: tuple[Tensor, ...] = (empty, capacity / 2, empty, empty)
        flow: Tensor = anyorder.scan(step, start, weather)[1]
        return flow
