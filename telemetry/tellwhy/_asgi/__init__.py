"""The middleware, its server span and the record of a finished request."""
