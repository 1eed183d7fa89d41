def spares_experts() -> bool:
    return True
