"""Arrays of one length, whose rows may be the parts of a model: the lines of a spectrum, or a mixture's components."""

from dataclasses import dataclass

import numpy as np

from jaxev._arrays import Array, xp
from jaxev._model.chart import Chart, Edges, gap_to_bound, rechart
from jaxev._model.space import Space
from jaxev._model.supports import Kind

FEWEST, MOST = 3, 12  # two labellings are no trouble, and an order of very many parts is mostly walls

Column = tuple[int, ...]  # one coordinate of each part


@dataclass(frozen=True)
class Parts:
    count: int
    columns: tuple[Column, ...]
    simplexes: tuple[Column, ...]  # whose coordinates are logs relative to the last part's
    bounded: frozenset[int]
    keys: tuple[Column, ...]  # the columns that can put the parts in order

    def relabelled(self, x: np.ndarray, labels: np.ndarray, chart: Chart) -> np.ndarray:
        """Each row of x with its parts in the order that the same row of `labels` gives."""
        bounded = np.isin(np.arange(x.shape[1]), list(self.bounded))
        edges, neutral = Edges(bounded, None, None, None), Chart.neutral(x.shape[1])
        x = rechart(x, edges, chart, neutral)
        for column in self.columns:
            x[:, column] = np.take_along_axis(x[:, column], labels, axis=1)
        for column in self.simplexes:
            logs = np.take_along_axis(np.pad(x[:, column], ((0, 0), (0, 1))), labels, axis=1)
            x[:, column] = logs[:, :-1] - logs[:, -1:]
        return rechart(x, edges, neutral, chart)

    def ranks(self, key: Column, x: Array, chart: Chart) -> Array:
        """Numbers that rise with each part's value of the key, whatever the chart."""
        values = x[..., np.array(key)]
        if key[0] not in self.bounded:
            return values
        return xp.sign(values) * -xp.log(2 * gap_to_bound(values, chart.sharpness[np.array(key)])[0])

    def in_order(self, key: Column, x: np.ndarray, chart: Chart) -> np.ndarray:
        return self.relabelled(x, np.argsort(self.ranks(key, x, chart), axis=1), chart)


def parts_of(space: Space) -> tuple[Parts, ...]:
    """One candidate for each length of array. Whether the model really treats them alike is not known here."""
    found = []
    for count in sorted({site.shape[0] for site in space.sites.values() if site.shape} & {*range(FEWEST, MOST + 1)}):
        columns, simplexes, bounded, keys = [], [], set[int](), []
        for site in (site for site in space.sites.values() if site.shape[:1] == (count,) and site.size):
            own = list(map(tuple, (site.start + np.arange(site.size)).reshape(site.free_shape[0], -1).T.tolist()))
            if site.free_shape[0] == count:
                columns += own
            elif site.free_shape == (count - 1,):
                simplexes += own
            if site.kind in (Kind.INTERVAL, Kind.PERIODIC):
                bounded.update(*own)
            if site.kind not in (Kind.PERIODIC, Kind.OTHER):
                keys += own
        if keys:
            found.append(Parts(count, tuple(columns), tuple(simplexes), frozenset(bounded), tuple(keys)))
    return tuple(found)
