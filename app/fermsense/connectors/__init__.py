"""Plant I/O: OPC UA, PI Web API and SQL sources behind one interface, and the polling loop. See docs/historian.md."""
