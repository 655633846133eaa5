"""The views that the debug page and the HTML reports share."""
