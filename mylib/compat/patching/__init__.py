"""Gives other libraries' functions new code, takes it back, and tells whether the code that it bypasses is theirs."""
