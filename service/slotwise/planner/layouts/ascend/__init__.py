"""The flat batch as Ascend runs it: split over PCP ranks, with an attention state, and padded for ACL graphs."""
