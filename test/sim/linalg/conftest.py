from support.fusion_fixtures import poison, random

__all__ = ["poison", "random"]
