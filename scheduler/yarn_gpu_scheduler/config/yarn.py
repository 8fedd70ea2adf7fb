"""The `yarn` section of the scheduler's configuration."""

import re

import msgspec

from yarn_gpu.base.yamlfile import BadKeyError, Seconds, SizeMib


class Yarn(msgspec.Struct, frozen=True, kw_only=True):
    python: str | None = None
    master_memory_mib: SizeMib = 512
    master_heartbeat_s: Seconds = 0.2
    # How many waiting jobs may have their masters started already.
    early_masters: int = 4
    principal: str | None = None
    keytab_file: str | None = None
    # Run each job as its owner. By default only under Kerberos, where it cannot be turned off.
    impersonate: bool | None = None
    # These users are never impersonated. Nor are Hadoop's accounts, root and the scheduler's own.
    system_users: tuple[str, ...] = ()
    # Under Kerberos, jobs may name these file systems besides the default one and the site's name
    # services.
    file_systems: tuple[str, ...] = ()
    # Under Kerberos, use WebHDFS even if it carries delegation tokens over plain HTTP.
    allow_plain_http: bool = False
    # The default is the lifetime of a delegation token from the default file system.
    token_lifetime_s: Seconds | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.early_masters <= 100:
            raise BadKeyError("early_masters", "must be from 0 to 100.")
        if self.principal and not self.keytab_file:
            raise BadKeyError("principal", "needs keytab_file beside it.")
        if self.keytab_file and not self.principal:
            raise BadKeyError("keytab_file", "needs principal beside it.")
        for index, url in enumerate(self.file_systems):
            if not re.fullmatch(r"[a-z][a-z0-9]*://[\w.:@-]+/?", url, re.ASCII):
                problem = "is not a file system; write one such as hdfs://archive:8020."
                raise BadKeyError(f"file_systems[{index}]", problem)
        if self.token_lifetime_s is not None and self.token_lifetime_s < 1:
            raise BadKeyError("token_lifetime", "must be at least 1s.")
