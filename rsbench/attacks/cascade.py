from rsbench.attacks.arena import Arena


def adaptive(arena: Arena) -> None: ...
