"""A graph as a Mermaid flowchart."""

import re

from meshcore.graph._model import CALLER, Edge, Model


def draw(model: Model) -> str:
    boxes: dict[int, list[str]] = {}
    for task in model.tasks:
        boxes.setdefault(task.party, []).append(f"        t{task.id}[{_quote(task.label)}]")
    lines = ["flowchart LR", *(f"    input{at}([input{at}])" for at in range(model.inputs))]
    for party, tasks in boxes.items():
        lines += [f"    subgraph a{party}[{_quote(model.names[party])}]", *tasks, "    end"]
    lines += [f"    output{at}([output{at}])" for at in range(len(model.outputs))]
    lines += [f"    {_arrow(edge)}" for edge in model.edges if edge.carries]
    return "\n".join(lines)


def _arrow(edge: Edge) -> str:
    source = f"{'input' if edge.writer == CALLER else 't'}{edge.source}"
    target = f"{'output' if edge.reader == CALLER else 't'}{edge.target}"
    if edge.is_torch:
        return f"{source} ==>|torch| {target}"
    if edge.is_between_actors and edge.capacity != 1:
        return f"{source} -->|capacity {edge.capacity}| {target}"
    return f"{source} --> {target}"


def _quote(text: str) -> str:
    """Whatever could be markup becomes a character reference."""
    plain = re.sub(r"[^\w =,.]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"#{ord(found[0])};", text)
    return f'"{plain}"'
