"""Ways in which real clusters differ from the usual sandbox. Each changes its plan."""

import datetime
import ipaddress
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import nvml_stub
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12
from hadoop_files import entry, include, write
from harness import until

from yarn_gpu_scheduler.tools.sandbox import DEFAULT_HADOOP
from yarn_gpu_scheduler.tools.sandbox.plan import Daemon
from yarn_gpu_scheduler.tools.sandbox.ports import LOOPBACK

RM = "yarn.resourcemanager"
CAPACITY = "yarn.scheduler.capacity"
PASSWORD = "sandbox-only"
_PACKAGE = "org.apache.hadoop.yarn.server.resourcemanager"
_ALLOCATIONS = """<allocations>
  <defaultQueueSchedulingPolicy>drf</defaultQueueSchedulingPolicy>
  <queue name="default"/>
  <queue name="limited">
    <maxResources>vcores=32, memory-mb=65536{}</maxResources>
    <maxRunningApps>1</maxRunningApps>
  </queue>
</allocations>
"""
# Of its 81920 MiB, the driver keeps some for itself.
_SMI_GPU = (
    "<gpu><product_name>H{}</product_name><uuid>GPU-{}</uuid><minor_number>{}</minor_number>"
    "<fb_memory_usage><used>0 MiB</used><free>81420 MiB</free></fb_memory_usage>"
    "<utilization><gpu_util>0 %</gpu_util></utilization></gpu>"
)


def short_silences(plan):
    """For tests that wait until a silent node is given up."""
    plan.scheduler_config["silence_timeout"] = "8s"


def fair(plan):
    """The Fair Scheduler. Its queue `limited` may hold 2 GPUs, and run one application."""
    del plan.files["capacity-scheduler.xml"]
    plan.files["yarn-site.xml"] |= {
        f"{RM}.scheduler.class": f"{_PACKAGE}.scheduler.fair.FairScheduler",
        "yarn.scheduler.fair.user-as-default-queue": "false",
        "yarn.resource-types.memory-mb.increment-allocation": 128,
    }
    gpus = ", yarn.io/gpu=2" * ("resource-types.xml" in plan.files)
    _write(plan, "fair-scheduler.xml", _ALLOCATIONS.format(gpus).encode())


def failover(plan):
    """resourcemanager-1 and resourcemanager-2, which elect their leader through ZooKeeper."""
    site, port = plan.files["yarn-site.xml"], next(plan.ports)
    addresses = [key for key in site if key.startswith(RM) and key.endswith(".address")]
    for key in addresses:
        del site[key]
    site |= {
        f"{RM}.ha.enabled": "true",
        f"{RM}.ha.rm-ids": "rm1,rm2",
        f"{RM}.cluster-id": "sandbox",
        f"{RM}.store.class": f"{_PACKAGE}.recovery.ZKRMStateStore",
        "hadoop.zk.address": f"{LOOPBACK}:{port}",
        f"{RM}.zk-address": f"{LOOPBACK}:{port}",
    }
    settings = (
        f"dataDir={plan.layout.data / 'zookeeper'}\nclientPort={port}\n"
        f"clientPortAddress={LOOPBACK}\ntickTime=1000\nadmin.enableServer=false\nforceSync=no\n"
    )
    main = "org.apache.zookeeper.server.ZooKeeperServerMain"
    daemons = {"zookeeper": Daemon([main, str(_write(plan, "zoo.cfg", settings.encode()))])}
    single = plan.daemons.pop("resourcemanager")
    for number in (1, 2):
        site[f"{RM}.hostname.rm{number}"] = LOOPBACK
        site |= {f"{key}.rm{number}": f"{LOOPBACK}:{next(plan.ports)}" for key in addresses}
        own = {f"{RM}.ha.id": f"rm{number}"}
        daemons[f"resourcemanager-{number}"] = replace(single, settings=own)
    plan.daemons = daemons | plan.daemons


def two_namenodes(plan):
    """namenode-1 and namenode-2 serve hdfs://sandbox. See `Sandbox.fail_over`."""
    core, site, data = plan.files["core-site.xml"], plan.files["hdfs-site.xml"], plan.layout.data
    core["fs.defaultFS"] = "hdfs://sandbox"
    scheme = "https" if "dfs.http.policy" in site else "http"
    del site[f"dfs.namenode.{scheme}-address"]
    site |= {
        "dfs.nameservices": "sandbox",
        "dfs.ha.namenodes.sandbox": "nn1, nn2",
        "dfs.namenode.shared.edits.dir": (data / "shared-edits").as_uri(),
        "dfs.client.failover.proxy.provider.sandbox": (
            "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider"
        ),
    }
    single = plan.daemons.pop("namenode")
    for number in (1, 2):
        for kind in ("rpc", scheme):
            address = f"{LOOPBACK}:{next(plan.ports)}"
            site[f"dfs.namenode.{kind}-address.sandbox.nn{number}"] = address
        own = {
            "dfs.ha.namenode.id": f"nn{number}",
            "dfs.namenode.name.dir": (data / f"namenode-{number}").as_uri(),
        }
        plan.daemons[f"namenode-{number}"] = replace(single, settings=own)
    activate = [plan.layout.hadoop / "bin" / "hdfs", "haadmin", "-transitionToActive", "nn1"]
    plan.after_format.append(lambda: shutil.copytree(data / "namenode-1", data / "namenode-2"))
    plan.after_start.append(lambda: until(lambda: not subprocess.call(activate), 180))


def impatient_datanodes(plan):
    """Hadoop's client waits 3 s for a DataNode that hangs, not 60, and 5 s for each replica."""
    plan.files["hdfs-site.xml"]["dfs.client.socket-timeout"] = 3000


def viewfs(plan):
    """The default file system is a mount table, in which /models leads elsewhere."""
    core = plan.files["core-site.xml"]
    hdfs, table = core["fs.defaultFS"], "fs.viewfs.mounttable.site"
    plan.files["hdfs-site.xml"]["dfs.namenode.rpc-address"] = hdfs.removeprefix("hdfs://")
    core |= {
        "fs.defaultFS": "viewfs://site",
        f"{table}.link./models": f"{hdfs}/mounted/models",
        f"{table}.linkFallback": f"{hdfs}/",
    }


def kms(plan):
    """A key server for encryption zones, on a cluster with Kerberos. Nobody can use `locked`."""
    copy = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy"
    into = f"-DoutputDirectory={plan.layout.hadoop / 'lib'}"
    for jar in (f"org.apache.hadoop:hadoop-kms:{DEFAULT_HADOOP}", "org.slf4j:jul-to-slf4j:1.7.36"):
        subprocess.run(["mvn", "--batch-mode", "-q", copy, f"-Dartifact={jar}", into], check=True)
    port, login = next(plan.ports), "hadoop.kms.authentication"
    core = plan.files["core-site.xml"]
    core["hadoop.security.key.provider.path"] = f"kms://http@localhost:{port}/kms"
    plan.files["kms-site.xml"] = {
        "hadoop.kms.http.host": LOOPBACK,
        "hadoop.kms.http.port": port,
        "hadoop.kms.key.provider.uri": f"jceks://file{plan.layout.data}/keys.jceks",
        f"{login}.type": "kerberos",
        f"{login}.kerberos.principal": "*",
        f"{login}.kerberos.keytab": core["hadoop.http.authentication.kerberos.keytab"],
        # DataNodes decrypt for WebHDFS's callers, and the scheduler fetches tokens for owners.
        **{
            f"hadoop.kms.proxyuser.{name}.{key}": value
            for name in ("hdfs", "yarn-gpu")
            for key, value in (("hosts", LOOPBACK), ("groups", "users"))
        },
    }
    rights = ("MANAGEMENT", "GENERATE_EEK", "DECRYPT_EEK", "READ")
    plan.files["kms-acls.xml"] = {
        **{f"default.key.acl.{right}": "*" for right in rights},
        **{f"key.acl.locked.{right}": "*" for right in rights if right != "DECRYPT_EEK"},
        # As is usual, HDFS itself may not read what it stores. Nor need the scheduler.
        "hadoop.kms.blacklist.DECRYPT_EEK": "hdfs,yarn-gpu",
    }
    folders = [f"-Dkms.config.dir={plan.layout.conf}", f"-Dkms.log.dir={plan.layout.logs}"]
    logging = f"-Dlog4j.configuration={(plan.layout.conf / 'log4j.properties').as_uri()}"
    main = [*folders, logging, "org.apache.hadoop.crypto.key.kms.server.KMSWebServer"]
    plan.daemons = {"kms": Daemon(main)} | plan.daemons


def filtered(plan):
    """The ResourceManager lists only what a caller may view. It must come after `fair`."""
    site = plan.files["yarn-site.xml"]
    site |= {"yarn.acl.enable": "true", "yarn.webapp.filter-entity-list-by-user": "true"}
    site.setdefault("yarn.admin.acl", "yarn")
    if capacity := plan.files.get("capacity-scheduler.xml"):
        capacity[f"{CAPACITY}.root.acl_administer_queue"] = "yarn"
    else:
        path, root = plan.layout.conf / "fair-scheduler.xml", '<queue name="root">'
        head, _, queues = path.read_text().partition("<queue ")
        queues = queues.replace("</allocations>", "</queue></allocations>")
        path.write_text(f"{head}{root}<aclAdministerApps>yarn</aclAdministerApps><queue {queues}")


def anonymous(plan):
    """The web servers take every caller for a guest. With any other filter YARN adds no login."""
    filters = ("http.lib.StaticUserWebFilter", "security.HttpCrossOriginFilterInitializer")
    names = ",".join(f"org.apache.hadoop.{name}" for name in filters)
    plan.files["core-site.xml"]["hadoop.http.filter.initializers"] = names


def includes(plan):
    """What names HDFS is in included files, behind variables and keys that are deprecated."""
    older = {"fs.defaultFS": "fs.default.name", "dfs.nameservices": "dfs.federation.nameservices"}
    moved = re.compile(
        r"fs\.(defaultFS|viewfs\..*)|dfs\.(nameservices|ha\..*|namenode.*-address.*)"
    )

    def rewrite():
        folder = plan.layout.conf
        write(folder / "parts/hosts.xml", entry("site.h\xf4te", LOOPBACK), encoding="ISO-8859-1")
        for name in ("core-site.xml", "hdfs-site.xml"):
            kept, apart = [], []
            for key, value in plan.files[name].items():
                if moved.fullmatch(key):
                    # ViewFS reads its links without filling in variables.
                    if "viewfs" not in key:
                        value = value.replace(LOOPBACK, "${site.h\xf4te}")
                        value = value.replace("sandbox", "${env.SITE_SERVICE:-sandbox}")
                    apart.append(entry(older.get(key, key), value, "<final>true</final>"))
                else:
                    kept.append(entry(key, value))
            write(part := folder / "parts" / name, *apart, encoding="UTF-16")
            hosts = include("parts/hosts.xml") + include("absent.xml", fallback="")
            write(folder / name, hosts, include(part.as_uri()), *kept)

    plan.after_write.append(rewrite)


def small_blocks(plan):
    """A file of a few MiB then spreads over the DataNodes as a large checkpoint does."""
    plan.files["hdfs-site.xml"]["dfs.blocksize"] = 1 << 20


def https(plan):
    """The web ports speak only TLS. It must come before `failover` and `two_namenodes`."""
    hdfs = plan.files["hdfs-site.xml"]
    hdfs["dfs.http.policy"] = "HTTPS_ONLY"
    hdfs["dfs.namenode.https-address"] = hdfs.pop("dfs.namenode.http-address")
    for node in plan.datanodes:
        node.settings["dfs.datanode.https.address"] = node.settings["dfs.datanode.http.address"]
    site = plan.files["yarn-site.xml"]
    site["yarn.http.policy"] = "HTTPS_ONLY"
    for settings, daemon in [(site, RM), *((n.settings, "yarn.nodemanager") for n in plan.nodes)]:
        settings[f"{daemon}.webapp.https.address"] = settings.pop(f"{daemon}.webapp.address")
    key, certificate = key_pair()
    locked = serialization.BestAvailableEncryption(PASSWORD.encode())
    keys = pkcs12.serialize_key_and_certificates(b"server", key, certificate, None, locked)
    plan.files["ssl-server.xml"] = {
        "ssl.server.keystore.location": str(_write(plan, "keys.p12", keys)),
        "ssl.server.keystore.type": "pkcs12",
        "ssl.server.keystore.password": PASSWORD,
    }
    plan.files["ssl-client.xml"] = {
        "ssl.client.truststore.location": str(_write(plan, "trust.p12", trust_store(certificate))),
        "ssl.client.truststore.type": "pkcs12",
        "ssl.client.truststore.password": PASSWORD,
    }


def labels(plan):
    """The queue `default` may use the label `gpu`, and `limited` not. See `label_last_node`."""
    plan.files["yarn-site.xml"] |= {
        "yarn.node-labels.enabled": "true",
        "yarn.node-labels.fs-store.root-dir": (plan.layout.data / "labels").as_uri(),
    }
    plan.files["capacity-scheduler.xml"] |= {
        f"{CAPACITY}.root.accessible-node-labels.gpu.capacity": 100,
        f"{CAPACITY}.root.default.accessible-node-labels": "gpu",
        f"{CAPACITY}.root.default.accessible-node-labels.gpu.capacity": 100,
        f"{CAPACITY}.root.limited.accessible-node-labels": " ",
    }


def label_last_node(yarn):
    node = yarn.node_of("nodemanager-2")
    for change in (["-addToClusterNodeLabels", "gpu"], ["-replaceLabelsOnNode", f"{node}=gpu"]):
        yarn.hadoop("yarn", "rmadmin", *change)
    until(lambda: {n.name: n.label for n in yarn.client.list_nodes()}[node] == "gpu")


def uncounted(plan):
    """YARN knows nothing of GPUs, and has its stock calculator, which counts only memory.

    It must come before `fair`.
    """
    del plan.files["resource-types.xml"]
    gpus = plan.files["yarn-site.xml"].pop("yarn.nodemanager.resource-type.yarn.io/gpu")
    plan.files.get("capacity-scheduler.xml", {}).pop(f"{CAPACITY}.resource-calculator", None)
    plan.scheduler_config["nodes"] = {"*": {"gpus": gpus}}


def plugin(plan):
    """YARN's own GPU plugin finds and hands out the GPUs: H100s, and on the last node H200s.

    Only what is native is stood in for: nvidia-smi, NVML, container-executor and its cgroups.
    """
    site, folder = plan.files["yarn-site.xml"], plan.layout.data / "plugin"
    gpus = site.pop("yarn.nodemanager.resource-type.yarn.io/gpu")
    driver = nvml_stub.Driver(folder)
    driver.reset(gpus * len(plan.nodes))
    # The NodeManagers would race to make it.
    (folder / "cgroups" / "devices" / "hadoop-yarn").mkdir(parents=True)
    executor = "yarn.nodemanager.linux-container-executor"
    site |= {
        "yarn.nodemanager.resource-plugins": "yarn.io/gpu",
        "yarn.nodemanager.container-executor.class": (
            "org.apache.hadoop.yarn.server.nodemanager.LinuxContainerExecutor"
        ),
        f"{executor}.cgroups.mount-path": str(folder / "cgroups"),
        "yarn.nodemanager.container-localizer.java.opts": "-Xmx256m -XX:TieredStopAtLevel=1",
        f"{executor}.cgroups.delete-timeout-ms": 1,
    }
    # This executor starts a JVM for each container's downloads.
    plan.scheduler_config |= {"simulated_gpus": False, "start_timeout": "6m"}
    for number, node in enumerate(plan.nodes):
        first, model = 1 + number * gpus, 200 if node is plan.nodes[-1] else 100
        for device in range(first, first + gpus):
            driver.set(device, name=f"H{model}")
        listing = "".join(_SMI_GPU.format(model, first + minor, minor) for minor in range(gpus))
        smi = ["echo", f"<nvidia_smi_log>{listing}</nvidia_smi_log>"]
        stand_in = [sys.executable, "-IS", Path(__file__).with_name("container_executor.py")]
        node.env.clear()
        _program(folder / str(number) / "nvidia-smi", smi, "")
        node.settings |= {
            # Hadoop 3.3 accepts only the folder.
            "yarn.nodemanager.resource-plugins.gpu.path-to-discovery-executables": (
                folder / str(number)
            ),
            f"{executor}.path": _program(
                folder / str(number) / "executor", [*stand_in, folder, first, gpus], '"$@"'
            ),
        }


def _program(path, command, rest):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\nexec {shlex.join(map(str, command))} {rest}\n")
    path.chmod(0o700)
    return str(path)


def key_pair(name="localhost"):
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    names = [x509.DNSName(name)]
    names += [x509.IPAddress(ipaddress.ip_address(LOOPBACK))] * (name == "localhost")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    return key, builder.sign(key, hashes.SHA256())


def trust_store(certificate):
    locked = serialization.BestAvailableEncryption(PASSWORD.encode())
    return pkcs12.serialize_java_truststore([pkcs12.PKCS12Certificate(certificate, b"a")], locked)


def _write(plan, name, content):
    plan.layout.conf.mkdir(parents=True, exist_ok=True)
    (plan.layout.conf / name).write_bytes(content)
    return plan.layout.conf / name
