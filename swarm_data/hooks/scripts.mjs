// Runs steer.py and guard.py for the agents whose hooks are JavaScript.
import { execFile } from "node:child_process";

// Written by `swarm_agents`: the argv of each script, and the settings of one plugin.
export const settings = JSON.parse(process.env.ONLYNE_SWARM_HOOKS);

function runScript([program, ...args], input) {
  return new Promise((resolve) => {
    const child = execFile(program, args, { maxBuffer: Infinity }, (error, stdout, stderr) =>
      resolve({ error, stdout, stderr }),
    );
    child.stdin.on("error", () => {}); // the exit status reports the failure
    child.stdin.end(JSON.stringify(input));
  });
}

// Returns once the scheduler permits the next model call.
export async function waitAtCheckpoint() {
  // The SIGTERM that stops a hop may end the script before it ends the agent.
  while ((await runScript(settings.steer, {})).error?.signal === "SIGTERM");
}

// Marks the pending notes as delivered, and returns their text.
export async function claimNotes({ waitsAtCheckpoint }) {
  const { stdout } = await runScript([...settings.steer, waitsAtCheckpoint ? "plugin" : "notes"], {});
  return stdout ? JSON.parse(stdout).hookSpecificOutput.additionalContext : "";
}

// Returns why the tool call is denied, or "" if it may run.
export async function findDenial(toolName, input, cwd) {
  if (!settings.guard) return "";
  const { error, stderr } = await runScript(settings.guard, { tool_name: toolName, tool_input: input, cwd });
  return error ? stderr.trim() || error.message : "";
}
