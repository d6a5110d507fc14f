"""What a link raises."""


class LinkError(ConnectionError):
    """A link is closed or has failed, or what came over it cannot be trusted."""


class RefusedError(LinkError):
    """The peer has another secret or protocol version, so trying again will not help."""
