"""One unit of work from its start to its record. ASGI, WSGI, Django and jobs are doors to it."""
