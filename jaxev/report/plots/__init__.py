"""Figures. Each is built without pyplot, so none leaves any global state behind."""

from jaxev.report.extras import require

require("matplotlib", "getdist")
