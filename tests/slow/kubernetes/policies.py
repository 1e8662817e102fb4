"""Stands in for a network plugin's policy controller, in the cluster's own network namespace.

It knows one kind of NetworkPolicy, which selects by labels and allows nothing.
"""

import os
import ssl
import subprocess
import time

import httpx

RULES = """
table inet policies {{}}
delete table inet policies
table inet policies {{
    chain forward {{
        type filter hook forward priority 0
        {}
    }}
}}
"""


def rules(api):
    for policy in api.get("/apis/networking.k8s.io/v1/networkpolicies").json()["items"]:
        spec, namespace = policy["spec"], policy["metadata"]["namespace"]
        labels = spec["podSelector"].get("matchLabels", {})
        query = {"labelSelector": ",".join(f"{name}={value}" for name, value in labels.items())}
        for pod in api.get(f"/api/v1/namespaces/{namespace}/pods", params=query).json()["items"]:
            for direction, end in (("Ingress", "daddr"), ("Egress", "saddr")):
                if direction in spec["policyTypes"] and "podIP" in pod["status"]:
                    yield f"ip {end} {pod['status']['podIP']} drop"


def main():
    assert os.uname().nodename == "node" and "CLUSTER" in os.environ, "only inside the cluster"
    tls = ssl.create_default_context(cafile="ca.crt")
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    tls.load_cert_chain("admin.crt", "admin.key")
    api, applied = httpx.Client(base_url="https://127.0.0.1", verify=tls), None
    while True:
        time.sleep(1)
        try:
            wanted = RULES.format("\n".join(rules(api)))
        except (httpx.HTTPError, KeyError):  # the API server is restarting
            continue
        if wanted != applied:
            subprocess.run(["nft", "-f", "-"], input=wanted, text=True, check=True)
            applied = wanted


if __name__ == "__main__":
    main()
