// An opencode plugin: the hop's permission rules, notes and the checkpoint.
import { relative } from "node:path";
import { claimNotes, findDenial, settings, waitAtCheckpoint } from "./scripts.mjs";

function matchesWildcard(name, pattern) {
  const source = pattern.replace(/[.+^${}()|[\]\\]/g, "\\$&").replaceAll("*", ".*").replaceAll("?", ".");
  return new RegExp(`^${source}$`).test(name);
}

// Returns the user's rules for the permission `name`, from their first restriction on. A catch-all
// "ask" is no restriction, because the template's `allow` is the answer to it.
function listUserRules(permissions, name) {
  let rules = [];
  for (const [key, value] of Object.entries(permissions)) {
    if (!matchesWildcard(name, key)) continue;
    for (const [pattern, action] of typeof value === "string" ? [["*", value]] : Object.entries(value)) {
      if (pattern === "*" && action !== "deny") rules = [];
      else if (rules.length > 0 || action !== "allow") rules.push([pattern, action]);
    }
  }
  return rules;
}

// The last matching rule applies, so the user's rules follow the hop's.
function mergeRules(permissions, hopRules) {
  const merged = { ...permissions };
  for (const [name, rules] of Object.entries(hopRules)) {
    const actions = {};
    for (const [pattern, action] of [...rules, ...listUserRules(permissions, name)]) {
      delete actions[pattern];
      actions[pattern] = action;
    }
    delete merged[name];
    merged[name] = actions;
  }
  return merged;
}

export async function registerHooks({ directory, worktree }) {
  let mainSessionId;
  return {
    async config(config) {
      const permissions = { ...config.permission };
      for (const key of settings.placeholder_keys) delete permissions[key];
      // Patterns of `edit` are relative to the worktree.
      const edit = settings.rules.edit.map(([pattern, action]) => [
        pattern === "*" ? pattern : relative(worktree, pattern),
        action,
      ]);
      config.permission = mergeRules(permissions, { ...settings.rules, edit });
    },
    async "chat.message"({ sessionID }) {
      mainSessionId ??= sessionID;
    },
    async "chat.params"() {
      await waitAtCheckpoint();
    },
    async "tool.execute.before"({ tool }, { args }) {
      const reason = tool === "bash" && (await findDenial(tool, args, directory));
      if (reason) throw new Error(reason);
    },
    async "tool.execute.after"({ sessionID }, result) {
      if (sessionID !== mainSessionId || typeof result?.output !== "string") return;
      // opencode records a call's usage only after this hook has returned.
      const notes = await claimNotes({ waitsAtCheckpoint: false });
      if (notes) result.output += `\n\n${notes}`;
    },
  };
}
