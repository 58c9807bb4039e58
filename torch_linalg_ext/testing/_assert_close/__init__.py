"""`assert_close`, and the pairs through which it compares."""
