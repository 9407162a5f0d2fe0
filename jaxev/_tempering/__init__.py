"""The engine: sweep, ladder, scout, references, integration, diagnostics and driver."""
