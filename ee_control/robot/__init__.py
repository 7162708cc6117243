"""Robot descriptions: the chain, and one reader per source."""
