"""The `access` section of the scheduler's configuration. docs/operating.md explains each key."""

import msgspec

from yarn_gpu.base.yamlfile import BadKeyError, SizeMib
from yarn_gpu_scheduler.config.accounts import NAME_RULE, is_name


class Access(msgspec.Struct, frozen=True, kw_only=True):
    # The principal for which Kerberos callers get a ticket. Without it, only tokens are accepted.
    principal: str | None = None
    keytab_file: str | None = None
    # In these realms, NAME@REALM is the user NAME. The default is the realm of `principal`.
    realms: tuple[str, ...] = ()
    # Maps any other principal to its user.
    principals: dict[str, str] = msgspec.field(default_factory=dict)
    operators: tuple[str, ...] = ()
    operator_groups: tuple[str, ...] = ()
    # Serve ordinary users even where their jobs can read the scheduler's state.
    trust_all_users: bool = False
    audit_file: str | None = None
    max_jobs_per_user: int = 10_000
    max_uploads_per_user_mib: SizeMib = 20 * 1024
    max_streams_per_user: int = 256

    def __post_init__(self) -> None:
        if self.principal and not self.keytab_file:
            raise BadKeyError("principal", "needs keytab_file beside it.")
        for key in ("keytab_file", "realms", "principals"):
            if getattr(self, key) and not self.principal:
                raise BadKeyError(key, "needs principal beside it.")
        for principal in self.principals:
            if "@" not in principal:
                raise BadKeyError("principals", f"{principal!r} needs its realm: NAME@REALM.")
        for key, names in (("operators", self.operators), ("principals", self.principals.values())):
            for name in names:
                if not is_name(name):
                    raise BadKeyError(key, f"{name!r} is not a user's name. {NAME_RULE}")
        for key in ("max_jobs_per_user", "max_streams_per_user"):
            if getattr(self, key) < 1:
                raise BadKeyError(key, "must be at least 1.")
