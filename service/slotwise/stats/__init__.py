"""Totals and histograms over many steps. Metrics, pages and tuning all read them."""
