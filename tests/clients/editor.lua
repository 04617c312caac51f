-- Edits the open spec in Neovim as a person would, and prints what the editor showed, as JSON.

local function wait(what, condition)
  assert(vim.wait(300000, condition, 10), "timed out waiting for " .. what)
end

local function text()
  return table.concat(vim.api.nvim_buf_get_lines(0, 0, -1, true), "\n") .. "\n"
end

local function go_to(words)
  assert(vim.fn.search(words, "cw") > 0, "the spec has no " .. words)
end

local function diagnostics(count, buffer)
  wait(count .. " diagnostics", function() return #vim.diagnostic.get(buffer or 0) == count end)
  return vim.tbl_map(function(found)
    local marked = vim.api.nvim_buf_get_text(found.bufnr, found.lnum, found.col, found.end_lnum, found.end_col, {})
    return { code = found.code, message = found.message, severity = found.severity, marked = marked[1] }
  end, vim.diagnostic.get(buffer or 0))
end

local function ask(method)
  local client = vim.lsp.get_clients()[1]
  return client:request_sync(method, vim.lsp.util.make_position_params(0, client.offset_encoding), 300000, 0)
end

local function session()
  local seen = { opened = diagnostics(1), actions = {} }

  go_to("681_280")
  vim.ui.select = function(actions, _, choose)
    seen.actions = vim.tbl_map(function(each) return each.action.title end, actions)
    choose(actions[1], 1)
  end
  vim.lsp.buf.code_action()
  seen.fixed = diagnostics(0)
  seen.fixed_text = text()
  seen.hover = ask("textDocument/hover").result.contents.value
  seen.unsupported = ask("textDocument/definition").err.code

  -- The emoji is two UTF-16 units, four bytes and one character.
  go_to("context")
  vim.cmd('normal! Oserved_as=["🙂"] precision=bf1')
  seen.typed = diagnostics(1)
  local items = ask("textDocument/completion").result
  seen.completions = vim.tbl_map(function(item) return item.label end, items)
  vim.lsp.util.apply_text_edits({ items[1].textEdit }, vim.api.nvim_get_current_buf(), "utf-16")
  diagnostics(0)
  vim.lsp.buf.format({ timeout_ms = 300000 })
  seen.formatted_text = text()
  vim.cmd.write()

  local spec = vim.api.nvim_get_current_buf()
  vim.cmd("split %:h/model.plim")
  vim.cmd("%substitute/vocab /vocal /")
  seen.unsaved = diagnostics(1, spec)
  return seen
end

local ok, result = xpcall(session, debug.traceback)
io.stdout:write(ok and vim.json.encode(result) or result)
vim.cmd(ok and "quitall!" or "cquit!")
