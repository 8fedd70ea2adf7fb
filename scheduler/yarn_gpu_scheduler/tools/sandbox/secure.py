"""What makes the sandbox's Hadoop a secure one: principals, settings and home folders."""

import secrets
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from yarn_gpu.base.files import write_private
from yarn_gpu.base.units import format_duration, parse_duration_s
from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.namenodes import locate, split_url
from yarn_gpu.hadoop.site import Site
from yarn_gpu.storage.hdfs.webhdfs import WebHdfs
from yarn_gpu_scheduler.hadoop.login import temporary_environment
from yarn_gpu_scheduler.tools.sandbox.daemons import Daemons
from yarn_gpu_scheduler.tools.sandbox.folders import Layout
from yarn_gpu_scheduler.tools.sandbox.kdc import REALM, Kdc
from yarn_gpu_scheduler.tools.sandbox.ports import LOOPBACK
from yarn_gpu_scheduler.tools.sandbox.settings import Settings

USERS = ("user1", "user2")
OPERATOR = "operator1"
# The first is HDFS's superuser. Both administer YARN.
HDFS = "hdfs/localhost"
YARN = "yarn/localhost"
SCHEDULER = "yarn-gpu/localhost"
# A client asks for a ticket for the host as it was written.
_WEB = ("HTTP/localhost", f"HTTP/{LOOPBACK}")
DEFAULT_TOKEN_LIFETIME_S = 7 * 86400
_MIN_TOKEN_LIFETIME_S = 80
# What containers inherit. They get no tickets.
INHERITED = ("KRB5_CONFIG", "JDK_JAVA_OPTIONS")


@dataclass(frozen=True)
class Kerberos:
    token_lifetime_s: int = DEFAULT_TOKEN_LIFETIME_S

    @classmethod
    def with_tokens_of(cls, lifetime: str | None) -> "Kerberos":
        try:
            lifetime_s = parse_duration_s(lifetime) if lifetime else DEFAULT_TOKEN_LIFETIME_S
        except ValueError as error:
            raise BadInputError(f"--token-lifetime: {error}") from None
        if not _MIN_TOKEN_LIFETIME_S <= lifetime_s <= 365 * 86400:
            raise BadInputError(
                f"--token-lifetime must be from {_MIN_TOKEN_LIFETIME_S}s to 365d: a job cannot "
                "use a token in its last minute, and needs time to start and to save."
            )
        return cls(round(lifetime_s))

    def describe(self) -> str:
        return f"Kerberos and tokens of {format_duration(self.token_lifetime_s)}"


def start_kdc(layout: Layout, port: int, wanted: Kerberos) -> None:
    kdc = Kdc(layout.kerberos)
    kdc.start(Daemons(layout), [*USERS, OPERATOR, HDFS, YARN, *_WEB], port)
    kdc.share_keytab(*_WEB)
    # The ticket is as short as the tokens, so a job that outlives them also tests the ticket's
    # renewal.
    kdc.add(SCHEDULER, ticket_lifetime_s=min(wanted.token_lifetime_s, 86400))
    write_private(_web_secret(layout), secrets.token_hex().encode())


def secured(files: Mapping[str, Settings], layout: Layout, wanted: Kerberos) -> dict[str, Settings]:
    """The site's files, with Kerberos turned on."""
    kdc = Kdc(layout.kerberos)
    lifetime_ms = 1000 * wanted.token_lifetime_s
    renewal_ms = min(lifetime_ms, 86400 * 1000)
    web_keytab = str(kdc.keytab(_WEB[0]))
    groups = {
        **dict.fromkeys(USERS, "users"),
        OPERATOR: "users,operators",
        **dict.fromkeys(("hdfs", "yarn", "yarn-gpu", "dr.who"), ""),
    }
    core: Settings = {
        "hadoop.security.authentication": "kerberos",
        "hadoop.security.authorization": "true",
        # These users have no accounts on this machine.
        "hadoop.user.group.static.mapping.overrides": ";".join(map("=".join, groups.items())),
        "hadoop.proxyuser.yarn-gpu.hosts": LOOPBACK,
        "hadoop.proxyuser.yarn-gpu.groups": "users",
        "hadoop.http.filter.initializers": (
            "org.apache.hadoop.security.AuthenticationFilterInitializer"
        ),
        "hadoop.http.authentication.type": "kerberos",
        "hadoop.http.authentication.kerberos.principal": "*",
        "hadoop.http.authentication.kerberos.keytab": web_keytab,
        "hadoop.http.authentication.signature.secret.file": str(_web_secret(layout)),
    }
    hdfs: Settings = {
        "dfs.block.access.token.enable": "true",
        "dfs.data.transfer.protection": "authentication",
        # Otherwise a DataNode needs root's ports, or HTTPS.
        "ignore.secure.ports.for.testing": "true",
        "dfs.web.authentication.kerberos.principal": "*",
        "dfs.web.authentication.kerberos.keytab": web_keytab,
        "dfs.namenode.delegation.token.max-lifetime": lifetime_ms,
        "dfs.namenode.delegation.token.renew-interval": renewal_ms,
    }
    for daemon in ("namenode", "datanode"):
        hdfs[f"dfs.{daemon}.kerberos.principal"] = f"{HDFS}@{REALM}"
        hdfs[f"dfs.{daemon}.keytab.file"] = str(kdc.keytab(HDFS))
    inherited = files["yarn-site.xml"]["yarn.nodemanager.env-whitelist"]
    yarn: Settings = {
        "yarn.acl.enable": "true",
        "yarn.admin.acl": "yarn,hdfs",
        "yarn.nodemanager.env-whitelist": ",".join((str(inherited), *INHERITED)),
        "yarn.resourcemanager.delegation.token.max-lifetime": lifetime_ms,
        "yarn.resourcemanager.delegation.token.renew-interval": renewal_ms,
    }
    for daemon in ("resourcemanager", "nodemanager"):
        yarn[f"yarn.{daemon}.principal"] = f"{YARN}@{REALM}"
        yarn[f"yarn.{daemon}.keytab"] = str(kdc.keytab(YARN))
    added: dict[str, Settings] = {
        "core-site.xml": core,
        "hdfs-site.xml": hdfs,
        "yarn-site.xml": yarn,
        # By default everyone administers the root queue, and so every application in it.
        "capacity-scheduler.xml": {"yarn.scheduler.capacity.root.acl_administer_queue": "yarn"},
    }
    return {name: settings | added.get(name, {}) for name, settings in files.items()}


def java_options(layout: Layout) -> list[str]:
    """Return the option that names the sandbox's KDC, if any. Java does not read KRB5_CONFIG."""
    config = Kdc(layout.kerberos).config
    return [f"-Djava.security.krb5.conf={config}"] if config.exists() else []


def daemon_variables(layout: Layout) -> dict[str, str]:
    if not (options := java_options(layout)):
        return {}
    return {"KRB5_CONFIG": str(Kdc(layout.kerberos).config), "JDK_JAVA_OPTIONS": options[0]}


def client_variables(layout: Layout) -> dict[str, str]:
    """Return a client's variables. They name a separate ticket cache, to spare the user's own."""
    if not (options := java_options(layout)):
        return {}
    return {
        "KRB5_CONFIG": str(Kdc(layout.kerberos).config),
        "KRB5CCNAME": f"FILE:{layout.kerberos / 'tickets'}",
        "SKEIN_DRIVER_JAVA_OPTIONS": options[0],
    }


def kinit_commands(folder: Path) -> list[str]:
    """How to log in as each user of the sandbox in `folder`, if it has a KDC."""
    kdc = Kdc(Layout(folder.resolve()).kerberos)
    names = (*USERS, OPERATOR) if kdc.config.exists() else ()
    return [f"kinit -kt {kdc.keytab(name)} {name}" for name in names]


def scheduler_settings(layout: Layout, hdfs_url: str) -> dict[str, object]:
    if not java_options(layout):
        return {}
    keytab = Kdc(layout.kerberos).keytab(SCHEDULER)
    login = {"principal": f"{SCHEDULER}@{REALM}", "keytab_file": str(keytab)}
    by_name = hdfs_url.replace(LOOPBACK, "localhost")
    return {
        "yarn": {**login, "file_systems": [by_name]},
        # Its users are made up, and only the sandbox's owner has their keytabs.
        "access": {**login, "operators": [OPERATOR], "trust_all_users": True},
    }


def make_folders(layout: Layout, conf: HadoopConf) -> None:
    """Create a private home for each user, and the scheduler's job_root, as an operator would."""
    hdfs = WebHdfs(Site(conf), locate(conf, *split_url(conf.default_file_system))[0], None)
    folders = {
        "/user": ("hdfs", 0o755),
        **{f"/user/{name}": (name, 0o700) for name in (*USERS, OPERATOR, "yarn-gpu")},
        "/yarn-gpu": ("yarn-gpu", 0o1733),
    }
    with as_superuser(layout):
        for path, (owner, mode) in folders.items():
            hdfs.call("PUT", "MKDIRS", PurePosixPath(path), permission=f"{mode:o}")
            hdfs.call("PUT", "SETOWNER", PurePosixPath(path), owner=owner)


def as_superuser(layout: Layout) -> AbstractContextManager[None]:
    """Act as HDFS's superuser in the block, by setting Kerberos's environment variables."""
    kdc = Kdc(layout.kerberos)
    variables = {
        "KRB5_CONFIG": str(kdc.config),
        "KRB5CCNAME": f"FILE:{kdc.keytab(HDFS).with_suffix('.tickets')}",
        "KRB5_CLIENT_KTNAME": str(kdc.keytab(HDFS)),
    }
    return temporary_environment(variables if kdc.config.exists() else {})


def _web_secret(layout: Layout) -> Path:
    return layout.kerberos / "web-secret"
