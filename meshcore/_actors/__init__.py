"""The actor core. Each row imports only from those above it; docs/architecture.md has a tour.

endpoints, grid, policies   what users write and keep. Their pickles name these modules.
model/         definitions, with no I/O
portals/       crossing between threads and the loop
wire/          getting a message to a peer's handler
client/        following an outgoing request to its outcome
server/        queueing, running and answering an incoming one; it never imports `client`
handles/       what users and libraries hold
running/       one actor's life in its process
supervision/   spawning, restarting and stopping a block's actors
diagnostics/   watching the rest; it never imports `supervision`
platform, core, node, current   building the parts, and connecting them
"""
