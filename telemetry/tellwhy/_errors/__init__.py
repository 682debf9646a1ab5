"""The six codes, the reasons behind them, and the words that a customer reads."""
