"""Workers on other hosts, which run a range of layers or prefill, and the links to them."""
