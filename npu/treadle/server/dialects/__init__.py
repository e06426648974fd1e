"""The wire formats. Each translates a body into the runtime's request, and the runtime's pieces into a reply.

`fields`, `bodies` and `replies` hold what they share. `completions` and `chat` answer in `choices`, and `responses` and
`messages` in `blocks`.
"""
