# Sends the request to the coder, and then to the reviewer.
set -e
request=$(cat)
sleep "${DEMO_PACE:-0}"
onlyne-swarm send coder "$request" >/dev/null
onlyne-swarm send reviewer "$request" --after sent >/dev/null
echo "Planned one change."
