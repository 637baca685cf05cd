"""Hypothesis, set up for examples that each compile kernels."""

import hypothesis


def for_each(strategy, visit, count, seed):
    """The same examples for the same seed. A failing one is not shrunk, since that takes minutes."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
    )
    @hypothesis.given(strategy)
    def run(example):
        visit(example)

    run()
