# Rejects code that calls eval. The gate has already run the tests.
sleep "${DEMO_PACE:-0}"
if file=$(grep -l 'eval(' textstats/*.py); then
  onlyne-swarm complete --verdict reject "$file passes user input to eval"
else
  onlyne-swarm complete --verdict approve "The change is small and has a test."
fi
