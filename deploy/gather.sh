#!/usr/bin/env bash
# gather.sh FOLDER PROGRAM...
#
# Lays out what an image needs to run the programs: FOLDER/bin has them, stripped, and
# FOLDER/packages lists the Debian packages of their libraries.
set -euo pipefail

if (($# < 2)); then
  echo "usage: $0 FOLDER PROGRAM..." >&2
  exit 2
fi
folder=$1
shift

package_of() {
  local program=$1 library=$2 path
  path=$(ldd "$program" | awk -v name="$library" '$1 == name && $3 ~ /^\// { print $3 }')
  path=$(realpath --quiet -- "$path")
  # dpkg knows a file of /usr/lib by that name, or as one of /lib.
  if ! { dpkg-query --search "$path" || dpkg-query --search "${path#/usr}"; } 2>/dev/null; then
    echo "$0: $program needs $library, which no installed Debian package provides" >&2
    return 1
  fi
}

install -D --strip --target-directory="$folder/bin" -- "$@"
for program in "$@"; do
  objdump --private-headers "$program" | awk '$1 == "NEEDED" && $2 !~ /^ld-/ { print $2 }' |
    while read -r library; do package_of "$program" "$library" || exit; done
done | cut -d: -f1 | LC_ALL=C sort --unique >"$folder/packages"
