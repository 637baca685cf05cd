"""SRU and SRU++, as the `sru` package has them."""
