// Loaded beside pi-onlyne, to close the gaps that would lose work, repeat it, or run up a bill.
import { spawnSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";

const ATOMIC_TEXT = process.platform === "linux" ? 3500 : 300; // PIPE_BUF, less the header
const SINK = ".onlyne/logs/rerouted";

const command = (words, text) =>
  spawnSync("onlyne-swarm", [...words, "--payload", "-"], { input: text ?? "", encoding: "utf8" });

const result = (text, isError) => ({ content: [{ type: "text", text }], isError });

const flag = (name) => {
  const at = process.argv.lastIndexOf(name);
  return at < 0 ? undefined : process.argv[at + 1];
};

// The plugin gives up on an outcome when the channel is down. Our commands spool it instead.
function keepOutcomes(pi, hop) {
  pi.on("tool_result", ({ toolName, input, content, isError }) => {
    if (hop.ended) return undefined;
    if (toolName === "swarm_quit") hop.ended = command(["quit"], input.reason).status === 0;
    if (toolName !== "swarm_complete" || typeof input.text !== "string") return undefined;
    hop.ended = (!isError && content[0]?.text?.includes('"ok":true')) || command(["complete"], input.text).status === 0;
    return hop.ended ? result('{"ok":true}', false) : undefined;
  });
}

// The plugin writes to a FIFO, which splits a text that quotes a header and may interleave a long one.
function keepSendsWhole(pi) {
  const rerouted = new Map();
  pi.on("tool_call", ({ toolName, toolCallId, input }) => {
    if (toolName !== "swarm_send") return;
    if (!input.text.includes("---swarm") && Buffer.byteLength(input.text) < ATOMIC_TEXT) return;
    const sent = command(["send", input.to], input.text);
    const said = JSON.stringify({ childId: sent.stdout.trim(), to: input.to });
    rerouted.set(toolCallId, sent.status === 0 ? result(said, false) : result(sent.stderr, true));
    writeFileSync(SINK, "");
    Object.assign(input, { to: `../${SINK}`, text: "" });
  });
  pi.on("tool_result", ({ toolCallId }) => rerouted.get(toolCallId));
}

// With an empty slot the plugin takes any task in the history: another hop's, or its own again.
function workOnOwnTaskOnce(pi, hop) {
  const prompt = readFileSync(`${process.env.ONLYNE_SWARM_HOP_DIR}/prompt.md`, "utf8");
  const pieces = prompt.split("$").map((piece) => piece.slice(1).trim()); // its template rewrites `$`
  const longest = pieces.reduce((a, b) => (b.length > a.length ? b : a));
  const isTask = (message) => message.customType === "onlyne-swarm-task";
  let claimed = false;
  pi.on("context", ({ messages }, context) => {
    const own = messages.filter((message) => !isTask(message) || message.content.includes(longest));
    claimed ||= own.some(isTask);
    if (hop.ended || (!claimed && own.length < messages.length)) context.abort();
    return { messages: own };
  });
  pi.on("turn_end", (_event, context) => {
    if (hop.ended) context.abort();
  });
}

// The plugin's reminder starts a turn, and each turn restarts its count, for ever.
function endWithoutExit(pi, hop) {
  let turns = 0;
  let failed = false;
  pi.on("message_end", ({ message }) => {
    if (message.role === "assistant") failed = message.stopReason === "error";
  });
  pi.on("agent_settled", ({ aborted }, context) => {
    if (!hop.ended && !aborted && (failed || ++turns > 1)) context.shutdown();
  });
}

// The plugin applies the overlay's model, which is out of date once a person has edited that file.
function keepModel(pi) {
  let started = false;
  pi.on("agent_start", () => {
    started = true;
  });
  pi.on("model_select", async ({ model, previousModel }) => {
    if (started || !previousModel || !flag("--model")?.endsWith(previousModel.id)) return;
    if (model.id !== previousModel.id) await pi.setModel(previousModel);
  });
  pi.on("thinking_level_select", ({ level }) => {
    const wanted = flag("--thinking");
    if (!started && wanted && level !== wanted) pi.setThinkingLevel(wanted);
  });
}

export default function guard(pi) {
  const hop = { ended: false };
  for (const part of [keepOutcomes, keepSendsWhole, workOnOwnTaskOnce, endWithoutExit, keepModel]) part(pi, hop);
}
