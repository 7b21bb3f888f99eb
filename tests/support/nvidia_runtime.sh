#!/bin/sh
# Docker's `nvidia` runtime for a machine without a GPU: runc, without the limits that a sandbox may not raise.
no_limits='s/"rlimits":\[[^]]*\]/"rlimits":[]/'
for word; do
  case ${previous:-} in
    --bundle) sed -i "$no_limits" "$word/config.json" ;;
    --process) sed -i "$no_limits" "$word" ;;
  esac
  previous=$word
done
exec runc "$@"
