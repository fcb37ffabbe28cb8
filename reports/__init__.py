"""Health reports and backtests."""
