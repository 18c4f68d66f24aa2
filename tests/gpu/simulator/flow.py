"""Cuts a kernel into basic blocks, ranked so that threads which part ways soon meet again."""

from tests.gpu.simulator.decoder import Step

_LONGEST_BLOCK = 64  # dead registers are dropped between blocks


class Block:
    """With a `condition`, the threads for which it holds go to the first of the `successors`. With none, they exit."""

    def __init__(self):
        self.steps, self.successors, self.condition, self.gate = [], [], None, None
        self.live_in, self.live_out, self.rank = set(), set(), 0

    def __lt__(self, other):
        return self.rank < other.rank


def entry_block(instructions):
    labels = [operands[0] for opcode, operands, _ in instructions if opcode == "label"]
    labelled = {label: Block() for label in labels}
    if len(labelled) < len(labels):
        raise NotImplementedError("two labels of one name in a function")
    entry = block = Block()
    for instruction in instructions:
        opcode, operands, _ = instruction
        if opcode == "label":
            block = _fall_through(block, labelled[operands[0]])
        elif opcode in ("bra", "exit"):
            ended, block = block, Block()
            ended.successors = [labelled[label] for label in operands[:1]]
            if len(operands) == 2:
                ended.condition = operands[1].key
                ended.successors.insert(0 if operands[1].negated else 1, block)
        else:
            step = Step(instruction)
            if step.gate or len(block.steps) == _LONGEST_BLOCK:
                block = _fall_through(block, Block())
                block.gate = step.gate
            block.steps.append(step)
    order = _reverse_postorder(entry)
    _rank(order)
    _find_live_registers(order)
    return entry


def _fall_through(block, following):
    block.successors = [following]
    return following


def _reverse_postorder(entry):
    order, seen, path = [], {entry}, [entry]
    while path:
        if unseen := [block for block in path[-1].successors if block not in seen]:
            seen.add(unseen[0])
            path.append(unseen[0])
        else:
            order.append(path.pop())
    return order[::-1]


def _rank(order):
    """Keeps each loop together, ahead of whatever follows it."""
    position = {block: i for i, block in enumerate(order)}
    predecessors, loops = {block: [] for block in order}, {block: [] for block in order}
    for block in order:
        for successor in block.successors:
            predecessors[successor].append(block)
    for start, header in enumerate(order):
        body, frontier = set(), [header]
        while frontier:
            found = {block for block in predecessors[frontier.pop()] if position[block] >= start} - body
            body |= found
            frontier += found
        for block in body:
            loops[block].append(start)
    for rank, block in enumerate(sorted(order, key=lambda block: [*loops[block], position[block]])):
        block.rank = rank


def _find_live_registers(order):
    written = {block: set() for block in order}
    for block in order:
        for step in block.steps:
            block.live_in.update(key for key in step.reads if key not in written[block])
            written[block].update(step.writes)
        block.live_in |= {block.condition} - written[block] - {None}
    growing = True
    while growing:
        growing = False
        for block in reversed(order):
            if new := set().union(*(successor.live_in for successor in block.successors)) - block.live_out:
                block.live_out |= new
                block.live_in |= new - written[block]
                growing = True
