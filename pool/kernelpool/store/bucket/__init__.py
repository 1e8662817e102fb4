"""A store in an S3 bucket, which pools on several machines can share. It needs the s3 extra."""

from .members import Address, Member, Members
from .storage import Bucket

__all__ = ["Address", "Bucket", "Member", "Members"]
