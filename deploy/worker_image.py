"""Run on the head of cluster.yaml: writes the autoscaler's file, with the head's AMI for workers.

`resolve:ssm:` needs ssm:GetParameters. Whoever runs `ray up` launches the head and has it, but the
head launches the workers, and the role that Ray gives it allows only EC2 and S3.
"""

import json
import sys
from pathlib import Path

import boto3

PLACEHOLDER = "same-as-head"


def head_image(region: str, cluster_name: str) -> str:
    filters = [
        {"Name": "tag:ray-cluster-name", "Values": [cluster_name]},
        {"Name": "tag:ray-node-type", "Values": ["head"]},
        {"Name": "instance-state-name", "Values": ["running"]},
    ]
    heads = list(boto3.resource("ec2", region_name=region).instances.filter(Filters=filters))
    if len(heads) != 1:
        sys.exit(f"error: the cluster {cluster_name} has {len(heads)} running heads in {region}")
    return str(heads[0].image_id)


def main(source: Path, target: Path) -> None:
    config = json.loads(source.read_text())
    image = head_image(config["provider"]["region"], config["cluster_name"])
    for node_type in config["available_node_types"].values():
        if node_type["node_config"].get("ImageId") == PLACEHOLDER:
            node_type["node_config"]["ImageId"] = image
    # A running autoscaler reads its file every few seconds, and must never see half of it.
    draft = target.with_suffix(".new")
    draft.write_text(json.dumps(config))
    draft.replace(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
