"""Matrix products, on float and on quantised weights."""
