"""What runs inside the namespaces. It needs only the standard library and the tool measured."""
