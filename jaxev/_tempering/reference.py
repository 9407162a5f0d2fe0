"""The normalised density at the foot of the ladder."""

from collections.abc import Callable
from typing import NamedTuple

from jaxev._arrays import Array, branch, select, xp
from jaxev._model.chart import Chart
from jaxev._tempering.flow import Flow
from jaxev._tempering.mixture import Component, Mixture


class Reference(NamedTuple):
    """The mixture's points y pass through the flow to x, and through the chart to the parameters."""

    chart: Chart
    flow: Flow
    mixture: Mixture

    @staticmethod
    def blank(dimension: int, standardised: Array) -> Reference:
        capacity = 128 if dimension <= 12 else 32 if dimension <= 64 else 8 if dimension <= 512 else 2
        chart = Chart.neutral(dimension)._replace(standardised=standardised)
        return Reference(chart, Flow.identity(dimension), Mixture.unit(dimension, capacity))

    def with_component(self, component: Component) -> Reference:
        """With one more component, given in x. Its weight is relative to all the others'."""
        flow = self.flow
        in_y = branch(flow.pivots.any(), lambda: carried(component, lambda x: flow.to_y(x)[0]), lambda: component)
        usable = xp.isfinite(in_y.log_volume + in_y.whitener.sum() + in_y.mean.sum())  # a flow can overflow
        return self._replace(mixture=select(usable, self.mixture.add(in_y), self.mixture))

    def log_density(self, x: Array) -> Array:
        y, log_jacobian = self.flow.to_y(x)
        return self.mixture.log_density(y) - log_jacobian


def carried(component: Component, mapping: Callable[[Array], Array]) -> Component:
    """The component's image under a map, linearised at its mean."""
    step = 0.01 * component.factor
    factor = (mapping(component.mean + step) - mapping(component.mean - step)) / 0.02
    return component._replace(
        mean=mapping(component.mean),
        factor=factor,
        whitener=xp.linalg.inv(factor),
        log_volume=xp.linalg.slogdet(factor)[1],
        dense=xp.array(True),
    )
