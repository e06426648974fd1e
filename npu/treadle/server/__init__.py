"""The runtime behind OpenAI's and Anthropic's HTTP interfaces.

`app` routes a request, one of `dialects` checks its body, and `intake` makes the runtime's request for each choice.
`jobs` hands each step's pieces from the runtime's loop to the event loop, where the dialect writes them out.
"""
