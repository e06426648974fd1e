"""The runtime behind OpenAI's HTTP interface.

`app` routes a request, `bodies` checks it, and `intake` makes the runtime's request for each choice. `jobs` hands each
step's pieces from the runtime's loop to the event loop, where `replies` writes them out.
"""
