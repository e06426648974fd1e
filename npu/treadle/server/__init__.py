"""The engine behind OpenAI's HTTP interface.

`app` routes a request, `bodies` checks it, and `intake` makes an `Answer` for each choice. `worker` steps the engine on
a thread of its own and hands each step's tokens to the event loop, where `replies` writes them out.
"""
