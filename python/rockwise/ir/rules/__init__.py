"""The verifier rules of each op, by level. A rule raises through `require`."""
