"""Plain data: segments, the record that is merged from them, and the raw trace."""
