"""Power limits for `moneq cap`. Nothing else in moneq writes to hardware."""
