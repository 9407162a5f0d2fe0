"""Figures. Each is built without pyplot, so none leaves any global state behind."""

from jaxev._extras import PLOTTING, require

require(*PLOTTING)
