"""One message to ranks on many hosts, and their answers, by way of the tree of agents.

A message goes down in `Envelope`s, and what comes back is merged into `Report`s on the way up. So
its sender, the *origin*, handles as many as the fan-out. Agents never unpickle: they merge answers
whose bytes are equal, and bundle the rest.

A relay holds nothing that matters, since both ends keep what they have sent (G2).
- The origin keeps a frame until each rank's host has it. If a relay dies or stalls, it sends the
  frame again, round that relay. `_protocol/multicast.py` says how order is kept (G3).
- A rank keeps its answer for as long as that frame is an open *question*. The origin pings the
  ranks that it is still waiting for, and they answer again. So it must ignore a repeat.
- An answer neither overtakes what its rank has sent directly, nor is overtaken by it. Answers to
  different questions may change places, though only if their ways differ.
"""
