"""The serve and package commands."""


def serve() -> None:
    raise NotImplementedError


def package() -> None:
    raise NotImplementedError
