"""The real ND4J is the judge here, so these tests need Java. `make samediff` runs them."""
