"""Clients for OPC UA, PI Web API and SQL historians, behind the `Source` protocol."""
